import numpy as np

from tests.helpers import make_texture
from wamcli.io.images import read_image
from wamcli.matching.encoding_cache import EncodingCache
from wamcli.matching.image_pyramid import ImagePyramid
from wamcli.matching.views import make_full_view


def test_cache_is_bounded_and_drops_encodings_of_deleted_images():
    cache, computed_scales = EncodingCache(max_bytes=250), []
    first, second = (ImagePyramid(read_image(make_texture(0)), None) for _ in range(2))

    def encode(image, scale):
        view = make_full_view(image.size, scale * np.eye(2))
        cache.get_or_compute(image, view, lambda: computed_scales.append(scale) or np.zeros(100, np.uint8))

    for scale in (1, 2, 1, 3, 1, 2):
        encode(first, scale)
    assert computed_scales == [1, 2, 3, 2] and cache.byte_count == 200
    del first
    encode(second, 1)
    assert computed_scales[4:] == [1] and cache.byte_count == 100
