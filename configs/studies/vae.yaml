# The objectives on hearts with five known factors. With no manifest, the study draws its own.
protocol: official
phantom: factors
seeds: [0, 1, 2]
jobs: 2
training: {minutes: 2}
methods:
  plain: {bundle: vae, model: {objective: plain}}
  beta: {bundle: vae, model: {objective: beta}}
  annealed: {bundle: vae, model: {objective: annealed}}
  dip_i: {bundle: vae, model: {objective: dip_i}}
  dip_ii: {bundle: vae, model: {objective: dip_ii}}
  factor: {bundle: vae, model: {objective: factor}}
  tc: {bundle: vae, model: {objective: tc}}
  joint: {bundle: vae, model: {objective: joint}}
  ml: {bundle: vae, model: {objective: ml, group: cavity, group_latents: 1}}
  rf: {bundle: vae, model: {objective: rf}}
  pro_vlae: {bundle: vae, model: {objective: pro_vlae}}
  causal: {bundle: vae, model: {objective: causal}}
  lie: {bundle: vae, model: {objective: lie}}
  infogan:
  infogan_cr: {bundle: infogan, model: {contrastive: true}}
  infogan_orojar: {bundle: infogan, model: {orojar: true}}
