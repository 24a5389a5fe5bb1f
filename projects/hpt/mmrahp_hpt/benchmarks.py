"""The 11 datasets and 4 ImageNet variants, in the directory layout of CoOp (Zhou et al., 2022)."""

from dataclasses import dataclass, replace

from mmrahp.utils.errors import InputError

from .language.knowledge import DEFAULT_TEMPLATE


@dataclass(frozen=True)
class Benchmark:
    """A dataset's location and its text templates.

    Attributes:
        title: Its name in ``split_zhou_<title>.json`` and in the language data.
        directory: Its directory, relative to ``$MMRAHP_DATA``.
        image_dir: The directory of its images, relative to ``directory``.
        supercategory: The plural noun for all its classes, in LLM prompts.
        subject: The template of a class name, in LLM prompts.
        template: Zero-shot CLIP's prompt template.
        layout: The key of its reader in ``datasets.layouts.LAYOUTS``.
    """

    title: str
    directory: str
    image_dir: str
    supercategory: str = 'objects'
    subject: str = '{}'
    template: str = DEFAULT_TEMPLATE
    layout: str = 'split_file'


def _create_fine_grained(
    title: str, directory: str, image_dir: str, noun: str, subject: str
) -> Benchmark:
    template = f'a photo of a {{}}, a type of {noun}.'
    return Benchmark(title, directory, image_dir, f'{noun} types', subject, template)


_IMAGENET = Benchmark('ImageNet', 'imagenet', 'images', layout='imagenet')


def _create_variant(
    directory: str, image_dir: str, layout: str = 'synset_directories'
) -> Benchmark:
    return replace(_IMAGENET, directory=directory, image_dir=image_dir, layout=layout)


DATASETS = {
    'imagenet': _IMAGENET,
    'caltech101': Benchmark('Caltech101', 'caltech-101', '101_ObjectCategories'),
    'oxford_pets': _create_fine_grained('OxfordPets', 'oxford_pets', 'images', 'pet', 'a pet {}'),
    'stanford_cars': Benchmark('StanfordCars', 'stanford_cars', '.', 'car types', 'a {} car'),
    'oxford_flowers': _create_fine_grained(
        'OxfordFlowers', 'oxford_flowers', 'jpg', 'flower', 'a flower {}'
    ),
    'food101': Benchmark(
        'Food101', 'food-101', 'images', 'food types', template='a photo of {}, a type of food.'
    ),
    'fgvc_aircraft': replace(
        _create_fine_grained(
            'FGVCAircraft', 'fgvc_aircraft', 'images', 'aircraft', 'a {} aircraft'
        ),
        layout='aircraft',
    ),
    'sun397': Benchmark('SUN397', 'sun397', 'SUN397', 'scene types', 'a {} scene'),
    'dtd': Benchmark(
        'DescribableTextures', 'dtd', 'images', 'texture types', 'a {} texture', '{} texture.'
    ),
    'eurosat': Benchmark(
        'EuroSAT',
        'eurosat',
        '2750',
        'land types in a centred satellite photo',
        template='a centered satellite photo of {}.',
    ),
    'ucf101': Benchmark(
        'UCF101',
        'ucf101',
        'UCF-101-midframes',
        'action types',
        'a person doing {}',
        'a photo of a person doing {}.',
    ),
}
# Test-only datasets, which use ImageNet's language data.
VARIANTS = {
    'imagenetv2': _create_variant(
        'imagenetv2', 'imagenetv2-matched-frequency-format-val', 'numbered_directories'
    ),
    'imagenet_sketch': _create_variant('imagenet-sketch', 'images'),
    'imagenet_a': _create_variant('imagenet-adversarial', 'imagenet-a'),
    'imagenet_r': _create_variant('imagenet-rendition', 'imagenet-r'),
}


def get_benchmark(name: str) -> Benchmark:
    benchmarks = DATASETS | VARIANTS
    if name not in benchmarks:
        raise InputError(f'the dataset {name!r} is not one of {", ".join(benchmarks)}')
    return benchmarks[name]
