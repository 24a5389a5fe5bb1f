"""Names past a token limit, through the server and `owlvit_vrd`."""

import pytest
from matplotlib.cbook import get_sample_data

from tests.test_server.harness import post_predict, run_server


@pytest.mark.parametrize(
    ('field', 'name', 'encoder'),
    [('objects', 'big ' * 10 + 'hat', 'OWL-ViT'), ('predicates', 'x ' * 70 + 'on', 'CLIP')],
)
def test_server_long_name_is_rejected_and_next_request_succeeds(inferencer, field, name, encoder):
    with get_sample_data('grace_hopper.jpg') as file:
        image = file.read()
    names = dict(objects='person, hat', predicates='wear')
    with run_server(inferencer) as client:
        response = post_predict(client, image, **{**names, field: name})
        assert response.status_code == 422 and f"{encoder}'s token limit" in response.text
        assert post_predict(client, image, **names).status_code == 200
