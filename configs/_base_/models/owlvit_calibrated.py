# OWL-ViT with name-independent calibration. tools/calibrate_detector.py fits its weights, which
# are valid only for these two lists.
detector = dict(
    type='CalibratedOwlViTDetector',
    name='google/owlvit-base-patch32',
    max_objects=40,
    # VRD's names, on which the correction of `owlvit_vrd` was trained.
    trained_objects=[
        'person', 'sky', 'building', 'truck', 'bus', 'table', 'shirt', 'chair', 'car', 'train',
        'glasses', 'tree', 'boat', 'hat', 'trees', 'grass', 'pants', 'road', 'motorcycle', 'jacket',
        'monitor', 'wheel', 'umbrella', 'plate', 'bike', 'clock', 'bag', 'shoe', 'laptop', 'desk',
        'cabinet', 'counter', 'bench', 'shoes', 'tower', 'bottle', 'helmet', 'stove', 'lamp',
        'coat', 'bed', 'dog', 'mountain', 'horse', 'plane', 'roof', 'skateboard', 'traffic light',
        'bush', 'phone', 'airplane', 'sofa', 'cup', 'sink', 'shelf', 'box', 'van', 'hand', 'shorts',
        'post', 'jeans', 'cat', 'sunglasses', 'bowl', 'computer', 'pillow', 'pizza', 'basket',
        'elephant', 'kite', 'sand', 'keyboard', 'plant', 'can', 'vase', 'refrigerator', 'cart',
        'skis', 'pot', 'surfboard', 'paper', 'mouse', 'trash can', 'cone', 'camera', 'ball', 'bear',
        'giraffe', 'tie', 'luggage', 'faucet', 'hydrant', 'snowboard', 'oven', 'engine', 'watch',
        'face', 'street', 'ramp', 'suitcase',
    ],
    reference_objects=[
        'apple', 'backpack', 'banana', 'barrel', 'baseball bat', 'baseball glove', 'bathtub',
        'bird', 'blanket', 'book', 'bread', 'bridge', 'broccoli', 'bucket', 'burger', 'butterfly',
        'cake', 'camel', 'candle', 'carrot', 'cheese', 'chicken', 'child', 'cookie', 'cow', 'crib',
        'curtain', 'deer', 'doll', 'donut', 'door', 'dress', 'drum', 'duck', 'egg', 'fan', 'fence',
        'fireplace', 'fish', 'flag', 'floor', 'flower', 'fork', 'fox', 'frisbee', 'frog', 'glove',
        'goat', 'grapes', 'guitar', 'hair', 'hair dryer', 'hammer', 'handbag', 'headphones',
        'helicopter', 'hot dog', 'ice cream', 'jar', 'kettle', 'knife', 'ladder', 'lemon', 'lion',
        'man', 'microphone', 'microwave', 'mirror', 'monkey', 'orange', 'pan', 'panda',
        'parking meter', 'pen', 'penguin', 'piano', 'picture', 'pig', 'pole', 'pumpkin', 'rabbit',
        'remote control', 'rock', 'rocket', 'rug', 'salad', 'sandwich', 'saucer', 'scarf',
        'scissors', 'sheep', 'sign', 'skirt', 'snow', 'spacesuit', 'speaker', 'spoon', 'squirrel',
        'stairs', 'statue', 'stop sign', 'strawberry', 'stroller', 'teddy bear', 'television',
        'tennis racket', 'tent', 'tiger', 'toaster', 'toilet', 'tomato', 'toothbrush', 'towel',
        'toy', 'tractor', 'turtle', 'violin', 'wall', 'water', 'wheelchair', 'window', 'wine glass',
        'woman', 'zebra',
    ],
)  # fmt: skip
