import itertools
import json
import re
from pathlib import Path

import pytest
from PIL import Image
from playwright.sync_api import expect

from mmrahp.apis.postprocessing import MAX_RELATIONS
from tests.test_server.harness import (
    DESKTOP,
    PHONE,
    choose_image,
    download_file,
    post_predict,
    upload_image,
    wait_for_result,
    wait_until,
)

DISPATCH_TRANSFER = """(target, { type, file, text }) => {
    const data = new DataTransfer();
    data.items.add(new File([new Uint8Array(file.bytes)], file.name));
    if (text) data.setData('text/plain', text);
    const options = { bubbles: true, cancelable: true, clipboardData: data, dataTransfer: data };
    return target.dispatchEvent(new (type === 'drop' ? DragEvent : ClipboardEvent)(type, options));
}"""
GET_FONT_SIZES = """texts => texts.map(
    text => parseFloat(getComputedStyle(text).fontSize) * text.getScreenCTM().a)"""
GET_VISIBLE_BOUNDS = """elements => elements
    .filter(element => element.checkVisibility({ visibilityProperty: true }))
    .map(element => element.getBoundingClientRect())"""
IS_UNCOVERED = """element => {
    const { x, y, width, height } = element.getBoundingClientRect();
    return element.contains(document.elementFromPoint(x + width / 2, y + height / 2));
}"""


def dispatch_transfer(page, selector, event_type, path, name, text=''):
    """Return whether the browser's default action would run."""
    file = {'name': name, 'bytes': list(path.read_bytes())}
    argument = {'type': event_type, 'file': file, 'text': text}
    return page.locator(selector).evaluate(DISPATCH_TRANSFER, argument)


def download_graph(page):
    return json.loads(Path(download_file(page, '#download-json').path()).read_bytes())


def hold_requests(page, pattern):
    """Return a function that releases the requests that match ``pattern``."""
    routes = []
    page.route(pattern, lambda route: routes.append(route))

    def release_requests():
        while not routes:
            page.wait_for_timeout(10)
        for route in routes:
            route.continue_()
        page.unroute(pattern)

    return release_requests


def test_page_dropped_image_is_drawn_explained_and_downloaded(open_page, image_path, look_spy):
    page = open_page()
    page.fill('#objects', 'person, hat, jacket')
    page.fill('#predicates', 'wear')
    page.fill('#threshold', '0')
    dispatch_transfer(page, '#drop', 'drop', image_path, 'my image.jpg')
    labels = page.locator('#diagram .edge text')
    labels.first.click()
    expect(page.locator('#prompts .score').first).not_to_be_empty()
    expect(page.locator('#selected')).to_contain_text('→ wear →')
    assert page.locator('#image .frame:visible').count() == 2

    page.fill('#predicates', '<b>骑</b> $x^2$')
    expect(labels.first).to_have_text('<b>骑</b> $x^2$')
    assert page.locator('b').count() == 0
    dashes = page.locator('.edge .line').first.evaluate('e => getComputedStyle(e).strokeDasharray')
    assert dashes != 'none'

    download = download_file(page, '#download-json')
    graph = json.loads(Path(download.path()).read_bytes())
    assert (download.suggested_filename, graph['image']) == ('my image.json', 'my image.jpg')
    assert len(graph['relations']) == page.locator('#relations li').count() > 0
    assert look_spy.call_count == 1


def test_page_own_names_give_the_graph_of_the_api_and_survive_a_reload(
    open_page, client, image_path
):
    page, names = open_page(), {'objects': 'woman, hat, glasses, flag', 'predicates': 'near, on'}
    for field, text in names.items():
        page.fill(f'#{field}', text)
    page.reload()
    expect(page.locator('#objects')).to_have_value(names['objects'])
    with page.expect_request('**/graph') as request:
        choose_image(page, image_path)
    expected = post_predict(client, image_path.read_bytes(), **names).json()
    assert request.value.post_data_json['threshold'] is None
    assert expected['relations'] and download_graph(page) == expected | {'image': 'officer.jpg'}

    page.click('#reset-objects')
    defaults = client.get('/api/defaults').json()
    expect(page.locator('#objects')).to_have_value(', '.join(defaults['objects']))


def test_page_slider_only_removes_and_empty_graph_offers_a_remedy(open_page, image_path):
    page = open_page()
    choose_image(page, image_path)
    triplet_sets = []
    for position in ('0', '0.1', '0.25', '1'):
        page.fill('#threshold', position)
        wait_for_result(page)
        graph = download_graph(page)
        boxes = [tuple(item['box']) for item in graph['objects']]
        relations = graph['relations']
        triplet_sets.append(
            {(boxes[r['subject']], r['predicate'], boxes[r['object']]) for r in relations}
        )
        expected_text = f'{float(position) ** 2:.3g}'
        expect(page.locator('#threshold')).to_have_attribute('aria-valuetext', expected_text)
        expect(page.locator('#threshold-value')).to_have_text(expected_text)
        is_capped = f'Limited to the best {MAX_RELATIONS}' in page.inner_text('#graph')
        assert is_capped == (len(relations) == MAX_RELATIONS)
    assert triplet_sets[0] and not triplet_sets[-1]
    assert all(lower >= higher for lower, higher in itertools.pairwise(triplet_sets))

    expect(page.locator('#advice')).to_contain_text('no relation reaches the threshold')
    page.get_by_role('button', name='Lower the threshold').click()
    expect(page.locator('#relations li').first).to_be_visible()


@pytest.mark.parametrize('viewport', [PHONE, DESKTOP], ids=['phone', 'desktop'])
def test_page_busy_graph_is_in_view_readable_and_zoomable(open_page, sample_images, viewport):
    page = open_page(viewport)
    page.select_option('#top', '30')
    release_upload = hold_requests(page, '**/api/scenes')
    page.set_input_files('#file', sample_images / 'motorcycle.jpg')
    expect(page.locator('#progress')).to_be_in_viewport(ratio=1)
    release_upload()
    wait_for_result(page)
    expect(page.locator('#advice')).to_contain_text('Limited to the best 30 relations')
    expect(page.locator('#image')).to_be_in_viewport(ratio=0.99)
    expect(page.locator('#viewport')).to_be_in_viewport(ratio=0.5)
    assert page.evaluate('document.documentElement.scrollWidth') <= viewport['width']
    assert min(page.locator('svg text').evaluate_all(GET_FONT_SIZES)) >= 12
    tags = page.locator('#image rect:not(.frame)').evaluate_all(GET_VISIBLE_BOUNDS)
    assert len(tags) >= 8
    for first, second in itertools.combinations(tags, 2):
        width = min(first['right'], second['right']) - max(first['left'], second['left'])
        height = min(first['bottom'], second['bottom']) - max(first['top'], second['top'])
        assert min(width, height) < 0.5

    edges = page.locator('#diagram [role=button]')
    edges.nth(28).focus()
    page.keyboard.press('Tab')
    expect(edges.last).to_be_focused()
    page.keyboard.press('Enter')
    expect(page.locator('#prompts .score').first).not_to_be_empty()
    expect(edges.last).to_have_attribute('aria-pressed', 'true')
    for element in page.locator('#image'), page.locator('#prompts'), edges.last:
        assert element.evaluate(IS_UNCOVERED)

    def get_diagram_width():
        return page.locator('#diagram').bounding_box()['width']

    initial_width = get_diagram_width()
    page.click('#zoom-in')
    assert get_diagram_width() == pytest.approx(1.3 * initial_width, abs=1)
    page.hover('#viewport')
    page.keyboard.down('Control')
    page.mouse.wheel(0, -250)
    page.keyboard.up('Control')
    wait_until(lambda: get_diagram_width() == pytest.approx(2.6 * initial_width, abs=1))
    page.click('#zoom-fit')
    assert page.locator('#viewport').evaluate(
        'e => e.scrollWidth <= e.clientWidth && e.scrollHeight <= e.clientHeight'
    )

    page.fill('#predicates', ',')
    expect(page.locator('#status.error')).to_be_in_viewport(ratio=1)


def test_page_failed_request_can_be_retried_and_its_error_clears(open_page, image_path):
    page = open_page()
    status = page.locator('#status')
    page.route('**/api/scenes', lambda route: route.abort(), times=1)
    page.set_input_files('#file', image_path)
    expect(status).to_contain_text('did not respond')
    assert page.input_value('#file') == ''  # Otherwise the same file would fire no event.
    choose_image(page, image_path)

    for pattern, selector in [
        ('**/prompts', '#relations button >> nth=0'),
        ('**/picture', '#download-visualization'),
    ]:
        page.route(pattern, lambda route: route.abort(), times=1)
        page.click(selector)
        expect(status).to_have_class('error')
        release_request = hold_requests(page, pattern)
        page.click(selector)
        expect(page.locator('#progress')).to_be_visible()
        release_request()
        expect(status).to_have_text(re.compile(r'^\d+ objects'))

    page.set_input_files('#file', {'name': 'a.jpg', 'mimeType': 'image/jpeg', 'buffer': b'text'})
    expect(status).to_contain_text('not an image')
    expect(page.locator('#download-json')).to_be_disabled()


def test_page_pasted_image_replaces_the_result_but_spreadsheet_cells_do_not(open_page, image_path):
    page, other_path = open_page(), image_path.with_name('motorcycle.jpg')
    choose_image(page, image_path)
    for selector in '#objects', 'body':
        assert dispatch_transfer(page, selector, 'paste', image_path, 'image.png', 'cup\r\nplate')
        expect(page.locator('#file-name')).to_have_text('officer.jpg')

    release_upload = hold_requests(page, '**/api/scenes')
    assert not dispatch_transfer(page, '#objects', 'paste', other_path, 'image.png')
    expect(page.locator('#status')).to_contain_text('image.png')
    assert page.is_disabled('#download-json') and page.is_disabled('#download-visualization')
    release_upload()
    wait_for_result(page)
    assert download_graph(page)['width'] == Image.open(other_path).width


def test_docs_prefilled_examples_succeed_and_jpeg_is_displayed(open_page, client, image_path):
    page = open_page()
    page.goto('/docs')
    scene_id = upload_image(client, image_path.read_bytes()).rpartition('/')[2]

    def execute_operation(path):
        block = page.locator(f'.opblock:has([data-path="/api/{path}"])')
        block.locator('.opblock-summary-control').click()
        block.get_by_role('button', name='Try it out').click()
        if path == 'predict':
            block.locator('input[type=file]').set_input_files(image_path)
        else:
            block.get_by_placeholder('scene_id').fill(scene_id)
        with page.expect_response(f'**/api/{path.format(scene_id=scene_id, index=0)}') as response:
            block.get_by_role('button', name='Execute').click()
        assert response.value.status == 200
        return response.value

    expected = post_predict(client, image_path.read_bytes()).json()['relations']
    assert expected and execute_operation('predict').json()['relations'] == expected
    assert execute_operation('scenes/{scene_id}/relations/{index}/prompts').json()
    execute_operation('scenes/{scene_id}/picture')
    expect(page.locator('.live-responses-table img')).not_to_have_js_property('naturalWidth', 0)
