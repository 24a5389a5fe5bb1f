import runpy
from pathlib import Path

from setuptools import find_namespace_packages, setup

ROOT = Path(__file__).parent


def read_requirements(path: Path) -> list[str]:
    lines = (line.partition('#')[0].strip() for line in path.read_text().splitlines())
    return [line for line in lines if line]


extras = {path.stem: read_requirements(path) for path in (ROOT / 'requirements').glob('*.txt')}
runtime = extras.pop('runtime')
extras['all'] = sorted({line for name in extras if name != 'tests' for line in extras[name]})
# Configs are at the top level of a checkout, and inside the package in a wheel.
package_directories = {
    'mmrahp': 'mmrahp',
    'mmrahp.configs': 'configs',
    'mmrahp_hpt': 'projects/hpt/mmrahp_hpt',
    'mmrahp_hpt.configs': 'projects/hpt/configs',
}
packages = [
    *package_directories,
    *(
        f'{package}.{name}'
        for package, directory in package_directories.items()
        for name in find_namespace_packages(directory, exclude=['*__pycache__'])
    ),
]
data_suffixes = ['css', 'html', 'js', 'json', 'safetensors', 'ttf', 'txt']

setup(
    name='mmrahp',
    version=runpy.run_path(str(ROOT / 'mmrahp' / '__init__.py'))['__version__'],
    description='Open-vocabulary scene graphs (RAHP) and CLIP prompt tuning (HPT) on MMEngine',
    long_description=(ROOT / 'README.md').read_text(encoding='utf-8'),
    long_description_content_type='text/markdown',
    license='Apache-2.0',
    # h5py, orjson and onnxruntime have no wheels for 3.15, where pip would start a compiler.
    python_requires='==3.14.*',
    packages=packages,
    package_dir=package_directories,
    package_data={'': [f'*.{suffix}' for suffix in data_suffixes]},
    install_requires=runtime,
    extras_require=extras,
    entry_points={
        'console_scripts': ['mmrahp = mmrahp.cli:main', 'mmrahp-hpt = mmrahp_hpt.cli:main']
    },
)
