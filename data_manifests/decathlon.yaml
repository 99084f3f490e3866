title: The Medical Segmentation Decathlon
layout: described
expects: dataset.json, imagesTr, labelsTr and imagesTs
citation: Antonelli et al., Nature Communications 13, 2022
terms: CC BY-SA 4.0
