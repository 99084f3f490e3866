title: Plain folders of images and labels
layout: folders
expects: images/ and labels/ with matching names, or each <name>.nii.gz beside its <name>_gt.nii.gz
hint: Each scan became a subject. Give scans of one person the same subject, or they may be split apart
