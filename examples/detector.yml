# PP-YOLOE+, made small enough to learn two shapes from scratch on a CPU.
# The published "s" model has width_mult 0.5, and sees images of about 640 pixels.
num_classes: 2
depth_mult: 0.33
width_mult: 0.25
pretrain_weights: null

epoch: 10
snapshot_epoch: 5  # how often to evaluate and save
log_iter: 6
save_dir: output
output_eval: output
worker_num: 1
use_gpu: false
use_ema: true
ema_black_list: [proj_conv.weight]

LearningRate:
  base_lr: 0.002
  schedulers:
    - {name: CosineDecay, max_epochs: 12}
    - {name: LinearWarmup, start_factor: 0.1, steps: 10}
OptimizerBuilder:
  optimizer: {type: AdamW, weight_decay: 0.01}
  regularizer: null

architecture: PPYOLOE
PPYOLOE: {backbone: CSPResNet, neck: CustomCSPPAN, yolo_head: PPYOLOEHead, post_process: null}
CSPResNet: {return_idx: [1, 2, 3], use_large_stem: true, use_alpha: true}
CustomCSPPAN: {out_channels: [768, 384, 192], act: swish, spp: true}
PPYOLOEHead:
  static_assigner_epoch: 7
  static_assigner: {name: ATSSAssigner}
  assigner: {name: TaskAlignedAssigner}
  nms: {name: MultiClassNMS, score_threshold: 0.01, nms_threshold: 0.6, keep_top_k: 100}

metric: COCO
TrainDataset: {name: COCODataSet, image_dir: images, anno_path: train.json, data_fields: [image, gt_bbox, gt_class]}
EvalDataset: {name: COCODataSet, image_dir: images, anno_path: val.json}

TrainReader:
  batch_size: 8
  sample_transforms:
    - Decode: {}
    - RandomFlip: {}
  batch_transforms:
    - BatchRandomResize: {target_size: [96, 128], keep_ratio: false}
    - NormalizeImage: {mean: [0, 0, 0], std: [1, 1, 1]}
    - Permute: {}
    - PadGT: {}
EvalReader: &evaluation
  batch_size: 8
  sample_transforms:
    - Decode: {}
    - Resize: {target_size: [128, 128], keep_ratio: false}
    - NormalizeImage: {mean: [0, 0, 0], std: [1, 1, 1]}
    - Permute: {}
TestReader: *evaluation
