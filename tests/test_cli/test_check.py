import json
import re
import shutil

from PIL import Image

from mmrahp.cli import main
from mmrahp.structures.jsonl import read_graphs


def test_check_with_valid_dataset_prints_summary_and_draws(sample_dataset, tmp_path, capsys):
    path = sample_dataset / 'val.jsonl'
    assert main(['check', str(path), '--draw', str(tmp_path), '--samples', '2']) == 0
    output, graphs = capsys.readouterr().out, list(read_graphs(path))
    labels = [item.label for graph in graphs for item in graph.objects]
    predicates = [relation.predicate for graph in graphs for relation in graph.relations]
    assert (
        f'6 images, {len(labels)} objects of {len(set(labels))} classes, '
        f'{len(predicates)} relations of {len(set(predicates))} predicates\n'
    ) in output
    assert re.search(rf' {predicates.count("wearing")}  wearing +#+\n', output)
    assert output.endswith('No problems.\n')
    assert [Image.open(path).format for path in tmp_path.iterdir()] == ['JPEG', 'JPEG']


def test_check_with_invalid_records_lists_each_error_with_its_line(
    sample_dataset, tmp_path, capsys
):
    line = (sample_dataset / 'val.jsonl').read_text().splitlines()[0]
    graphs = [json.loads(line) | {'image': f'{index}.jpg'} for index in range(9)]
    shutil.copy(sample_dataset / 'objects.txt', tmp_path)
    for graph in graphs:
        shutil.copyfile(sample_dataset / json.loads(line)['image'], tmp_path / graph['image'])

    (tmp_path / graphs[0]['image']).unlink()
    image_path = tmp_path / graphs[1]['image']
    image_path.write_bytes(image_path.read_bytes()[:9000])
    graphs[2]['objects'][0]['box'] = [700, 700, 900, 900]
    graphs[3]['objects'][0]['box'] = [200, 100, 50, 40]
    graphs[4]['relations'][0]['object'] = 99
    graphs[5]['objects'][0]['label'] = 'unicorn'
    graphs[6]['width'] += 100
    graphs[7]['objects'][0]['box'] = [0.1, 0.1, 0.5, 0.5]
    (tmp_path / 'train.jsonl').write_text('\n'.join(map(json.dumps, graphs)))

    assert main(['check', str(tmp_path / 'train.jsonl'), '--draw', str(tmp_path / 'samples')]) == 1
    errors_by_line = dict(re.findall(r'train\.jsonl, line (\d): (.*)', capsys.readouterr().out))
    causes = 'No such file|truncated|outside|inverted|out of range|unicorn|annotated as|normalized'
    assert sorted(errors_by_line) == list('12345678')
    for line, cause in enumerate(causes.split('|'), 1):
        assert cause in errors_by_line[str(line)]
