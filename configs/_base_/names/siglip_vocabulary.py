# siglip_corpus's default vocabulary, model-written. It omits most of what people wear, the sky and
# the grass, which are in many images and say little about them.
default_objects = [
    'person', 'airplane', 'apple', 'backpack', 'bag', 'ball', 'banana', 'baseball bat', 'basket',
    'bear', 'bed', 'bench', 'bicycle', 'bird', 'boat', 'book', 'bottle', 'bowl', 'box', 'bread',
    'broccoli', 'building', 'bus', 'cabinet', 'cake', 'camera', 'candle', 'car', 'carrot', 'cart',
    'cat', 'cell phone', 'chair', 'clock', 'couch', 'counter', 'cow', 'cup', 'desk', 'dog', 'donut',
    'elephant', 'fence', 'fire hydrant', 'flag', 'flower', 'fork', 'frisbee', 'giraffe', 'guitar',
    'hat', 'horse', 'hot dog', 'keyboard', 'kite', 'knife', 'lamp', 'laptop', 'microphone',
    'microwave', 'mirror', 'monitor', 'motorcycle', 'orange', 'oven', 'pan', 'pillow', 'pizza',
    'plant', 'plate', 'refrigerator', 'remote', 'sandwich', 'scissors', 'sheep', 'shelf', 'sign',
    'sink', 'skateboard', 'skis', 'snowboard', 'spoon', 'stove', 'street', 'suitcase', 'surfboard',
    'table', 'teddy bear', 'tennis racket', 'tie', 'toilet', 'toothbrush', 'traffic light', 'train',
    'tree', 'truck', 'umbrella', 'vase', 'wine glass', 'zebra',
]  # fmt: skip

default_predicates = [
    'carrying', 'catching', 'cutting', 'cutting with', 'drinking from', 'driving', 'eating',
    'eating with', 'flying', 'hitting', 'hitting with', 'holding', 'kicking', 'looking at',
    'lying on', 'reading', 'riding', 'sitting on', 'skateboarding on', 'skiing on',
    'snowboarding on', 'standing on', 'surfing on', 'talking on', 'throwing', 'wearing',
    'working on', 'parked on', 'behind', 'in', 'in front of', 'next to', 'on', 'under',
]  # fmt: skip
