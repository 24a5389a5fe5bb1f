"""Build a VRD training set from the images that VRD shares with COCO.

A VRD file name starts with a Flickr id, which Visual Genome's image_data.json maps to a COCO id.
The COCO copies may have any size: the boxes are scaled to each copy.
"""

import argparse
import shutil
from pathlib import Path

from mmrahp.structures.photos import read_image_size
from mmrahp.utils.errors import InputError, exit_on_input_error
from mmrahp.utils.files import read_json, write_json


def scale_triplets(triplets: list[dict], x_scale: float, y_scale: float) -> list[dict]:
    """VRD's boxes are [ymin, ymax, xmin, xmax]."""
    scales = (y_scale, y_scale, x_scale, x_scale)

    def scale_entity(entity: dict) -> dict:
        return {**entity, 'bbox': [round(v * s, 2) for v, s in zip(entity['bbox'], scales)]}

    return [
        {**triplet, **{role: scale_entity(triplet[role]) for role in ('subject', 'object')}}
        for triplet in triplets
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        'vrd', type=Path, help='holds annotations_train.json and train_image_metadata.json'
    )
    parser.add_argument('image_data', help="Visual Genome's image_data.json")
    parser.add_argument('coco', type=Path, help="COCO's train2017 directory")
    parser.add_argument('--exclude', metavar='FILE', help='JSON with a list of ids under "coco"')
    parser.add_argument('--out', type=Path, required=True, help='a new directory')
    args = parser.parse_args()

    excluded_ids = set(read_json(args.exclude)['coco']) if args.exclude else set()
    coco_paths = {
        str(entry['flickr_id']): args.coco / f'{entry["coco_id"]:012d}.jpg'
        for entry in read_json(args.image_data)
        if entry.get('coco_id') and entry['coco_id'] not in excluded_ids
    }
    sizes = read_json(args.vrd / 'train_image_metadata.json')
    annotations = {}
    for name, triplets in read_json(args.vrd / 'annotations_train.json').items():
        path = coco_paths.get(name.partition('_')[0])
        if triplets and path and path.is_file():
            width, height = read_image_size(path)
            scales = width / sizes[name]['width'], height / sizes[name]['height']
            annotations[path.name] = scale_triplets(triplets, *scales)
    if not annotations:
        raise InputError(f"{args.coco}: it holds none of VRD's training images")

    args.out.mkdir(parents=True)
    (args.out / 'images').mkdir()
    for name in annotations:
        shutil.copyfile(args.coco / name, args.out / 'images' / name)
    for name in ('objects.json', 'predicates.json'):
        shutil.copyfile(args.vrd / name, args.out / name)
    write_json(args.out / 'annotations_train.json', annotations, indent=None)
    print(f'Wrote {len(annotations):,} images to {args.out}')


if __name__ == '__main__':
    with exit_on_input_error('vrd_from_coco.py'):
        main()
