# Every objective on sprites with five known factors, seen at 32 by 32 pixels.
# With no manifest, the study draws its own.
# Each objective's own weights are the best of three, by the MIG of seed 0 on other sprites.
protocol: official
phantom: sprites
seeds: [1, 2, 3]
jobs: 2
data: {spacing_mm: [2], patch_size: [32], normalisation: window, window: [0, 1]}
training: {steps: 1500}
methods:
  plain: {bundle: vae, model: {objective: plain, deviation: 0.2}}
  beta: {bundle: vae, model: {objective: beta, deviation: 0.2}}
  annealed: {bundle: vae, model: {objective: annealed, deviation: 0.2}}
  dip_i: {bundle: vae, model: {objective: dip_i, deviation: 0.2}, training: {weights: {dip_i: 3}}}
  dip_ii: {bundle: vae, model: {objective: dip_ii, deviation: 0.2}}
  factor: {bundle: vae, model: {objective: factor, deviation: 0.2}, training: {weights: {critic_tc: 6}}}
  tc: {bundle: vae, model: {objective: tc, deviation: 0.2}, training: {weights: {total_correlation: 2.4}}}
  joint: {bundle: vae, model: {objective: joint, deviation: 0.2, categories: 3}, training: {weights: {capacity: 9, category_capacity: 9}}}
  ml: {bundle: vae, model: {objective: ml, deviation: 0.2, group: size, group_latents: 1}, training: {weights: {beta_kl: 2.4}}}
  rf: {bundle: vae, model: {objective: rf, deviation: 0.2}, training: {weights: {critic_tc: 6}}}
  pro_vlae: {bundle: vae, model: {objective: pro_vlae, deviation: 0.2}, training: {weights: {beta_kl: 24}}}
  causal: {bundle: vae, model: {objective: causal, deviation: 0.2, concepts: [shape, size, turn, x, y]}, training: {weights: {concept_prior: 90}}}
  lie: {bundle: vae, model: {objective: lie, deviation: 0.2}, training: {weights: {hessian: 12}}}
  groupified: {bundle: vae, model: {objective: groupified, deviation: 0.2}, training: {weights: {abel: 3, order: 3}}}
  dear: {bundle: vae, model: {objective: dear, deviation: 0.2, concepts: [shape, size, turn, x, y]}, training: {weights: {concept_prior: 90}}}
  ip_irm: {bundle: vae, model: {objective: ip_irm}, training: {weights: {invariance: 1.5}}}
  # At the default weight of `information`, a GAN draws every sprite in one place.
  infogan: {bundle: infogan, model: {widths: [8, 16, 32]}, training: {weights: {information: 9}}}
  infogan_cr: {bundle: infogan, model: {widths: [8, 16, 32], contrastive: true}, training: {weights: {information: 3, contrastive: 0.15}}}
  infogan_orojar: {bundle: infogan, model: {widths: [8, 16, 32], orojar: true}, training: {weights: {information: 3, orojar: 0.3}}}
  infogan_style: {bundle: infogan, model: {widths: [8, 16, 32], generator: style}, training: {weights: {information: 3}}}
  ib_gan: {bundle: infogan, model: {widths: [8, 16, 32], bottleneck: true}, training: {weights: {information: 3, bottleneck: 0.03}}}
  ps_sc: {bundle: infogan, model: {widths: [8, 16, 32], generator: constricted, simple: true}, training: {weights: {information: 3}}}
  finegan: {bundle: infogan, model: {widths: [8, 16, 32], generator: fine}, training: {weights: {information: 3, shape: 1.5}}}
