from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[2]
INDEX = yaml.safe_load((ROOT / 'model-index.yml').read_text())
COLLECTIONS = {collection['Name']: collection for collection in INDEX['Collections']}


@pytest.mark.parametrize('model', INDEX['Models'], ids=lambda model: model['Name'])
def test_model_index_entry_has_existing_files_and_documented_figures(model):
    paths = model['Config'], model['README'], COLLECTIONS[model['In Collection']]['README']
    assert all((ROOT / path).is_file() for path in [*paths, model.get('Weights', paths[0])])
    lines = (ROOT / model['README']).read_text().splitlines()
    rows = [set(line.replace('|', ' ').split()) for line in lines]
    for result in model['Results']:
        assert model['Metadata']['Source'] in ('measured', 'paper')
        assert any(set(map(str, result['Metrics'].values())) <= row for row in rows), result


def test_model_index_names_are_unique():
    names = [model['Name'] for model in INDEX['Models']]
    assert len(set(names)) == len(names)
