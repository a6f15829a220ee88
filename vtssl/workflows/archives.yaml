# Each archive's path, size and SHA-256, as TensorFlow Datasets lists them in url_checksums/.
coco-2017:
  server: http://images.cocodataset.org
  archives:
    - [annotations/annotations_trainval2017.zip, 252907541, "113a836d90195ee1f884e704da6304dfaaecff1f023f49b6ca93c4aaae470268"]
    - [zips/val2017.zip, 815585330, "4f7e2ccb2866ec5041993c9cf2a952bbed69647b115d0f74da7ce8f4bef82f05"]
    - [zips/train2017.zip, 19336861798, "69a8bb58ea5f8f99d24875f21416de2e9ded3178e903f1f7603e283b9e06d929"]
coco-2014:
  server: http://images.cocodataset.org
  archives:
    - [annotations/annotations_trainval2014.zip, 252872794, "031296bbc80c45a1d1f76bf9a90ead27e94e99ec629208449507a4917a3bf009"]
    - [zips/val2014.zip, 6645013297, "fe9be816052049c34717e077d9e34aa60814a55679f804cd043e3cbee3b9fde0"]
    - [zips/train2014.zip, 13510573713, "ede4087e640bddba550e090eae701092534b554b42b05ac33f0300b984b31775"]
omniglot:
  server: https://github.com/brendenlake/omniglot/raw/master/python
  archives:
    - [images_background.zip, 9464212, "ad41ab679c8b5d90b271ef46be6987cc81211774a695c29dcc5367b2b26ee640"]
    - [images_evaluation.zip, 6462886, "1f61a8f3366785b057fc117d9228e78a16e3d976c8953b2a10fcc74cf0609cee"]
cifar10:
  server: https://www.cs.toronto.edu/~kriz
  archives:
    - [cifar-10-binary.tar.gz, 170052171, "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd"]
