"""Print an image's top triplets from an exported model, with only onnxruntime, NumPy and Pillow.

Usage: python examples/run_onnx.py mmrahp.onnx image.jpg
"""

import argparse
import json

import numpy as np
import onnxruntime
from PIL import Image, ImageOps

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument('model')
parser.add_argument('image')
parser.add_argument('--top', type=int, default=10)
args = parser.parse_args()

session = onnxruntime.InferenceSession(args.model)
metadata = session.get_modelmeta().custom_metadata_map
object_names, predicate_names = json.loads(metadata['objects']), json.loads(metadata['predicates'])

image = np.asarray(ImageOps.exif_transpose(Image.open(args.image)).convert('RGB'))
output_names = ['boxes', 'labels', 'pairs', 'predicates', 'scores']
boxes, labels, pairs, predicates, scores = session.run(output_names, {'photo': image})

for pair, predicate, score in zip(pairs[: args.top], predicates, scores):
    subject, target = (f'{object_names[labels[i]]} {[round(v) for v in boxes[i]]}' for i in pair)
    print(f'{score:.3f}', subject, predicate_names[predicate], target, sep='\t')
