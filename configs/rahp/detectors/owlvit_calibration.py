# The input of tools/calibrate_detector.py. The name lists are model-written.
_base_ = '../../_base_/models/owlvit_calibrated.py'

# The model whose `detector.adapter.correction_weight` is copied.
correction_from = 'owlvit_vrd'

# Each name of a group is queried, with the boxes of the whole group as its ground truth.
synonyms = [
    ['person', 'human'], ['bike', 'bicycle'], ['car', 'automobile'], ['motorcycle', 'motorbike'],
    ['airplane', 'plane', 'aircraft', 'aeroplane'], ['truck', 'lorry'], ['boat', 'watercraft'],
    ['traffic light', 'traffic signal', 'stoplight'], ['hydrant', 'fire hydrant'],
    ['cow', 'cattle'], ['backpack', 'rucksack'], ['umbrella', 'parasol'], ['handbag', 'purse'],
    ['tie', 'necktie'], ['suitcase', 'luggage', 'baggage'], ['frisbee', 'flying disc'],
    ['ball', 'sports ball'], ['baseball bat', 'bat'], ['baseball glove', 'mitt'],
    ['tennis racket', 'racket', 'racquet'], ['donut', 'doughnut'], ['sofa', 'couch'],
    ['potted plant', 'houseplant'], ['toilet', 'lavatory'], ['tv', 'television'],
    ['laptop', 'notebook computer'], ['mouse', 'computer mouse'], ['remote', 'remote control'],
    ['phone', 'cell phone', 'mobile phone', 'smartphone'], ['microwave', 'microwave oven'],
    ['sink', 'washbasin'], ['refrigerator', 'fridge'], ['teddy bear', 'stuffed animal'],
    ['hair drier', 'hair dryer'], ['glasses', 'eyeglasses', 'spectacles'], ['pants', 'trousers'],
    ['road', 'street', 'roadway'], ['monitor', 'computer screen'], ['cabinet', 'cupboard'],
    ['counter', 'countertop'], ['bush', 'shrub'], ['pillow', 'cushion'], ['faucet', 'tap'],
    ['trash can', 'garbage can'], ['cone', 'traffic cone'], ['watch', 'wristwatch'],
    ['grass', 'lawn'], ['post', 'pole'], ['roof', 'rooftop'], ['hat', 'cap'], ['stove', 'cooker'],
    ['shoe', 'shoes', 'footwear'], ['jacket', 'coat'], ['mountain', 'hill'],
]  # fmt: skip

# The datasets do not annotate these. Each box of the class is model-labelled with the name of
# each list that has the highest pretrained logit.
subclasses = dict(person=[['man', 'woman', 'child'], ['man', 'woman', 'boy', 'girl']])

# Assumed absent from every image: negative examples that resemble an annotated class.
absent_objects = [
    'camel', 'deer', 'drum', 'fox', 'frog', 'helicopter', 'lion', 'monkey', 'panda', 'penguin',
    'pig', 'rabbit', 'rocket', 'spacesuit', 'squirrel', 'tiger', 'tractor', 'turtle', 'violin',
    'wheelchair',
]  # fmt: skip

# `vrd_weight` scales the loss on VRD, whose boxes are incomplete.
fit = dict(step_count=1000, batch_size=2048, learning_rate=0.01, weight_decay=0.05, vrd_weight=1.0)
