"""Generated training directories."""

import pickle

import h5py
import numpy as np
from PIL import Image

from tests.helpers import make_texture
from tests.rendering import make_camera, render_view

IMAGE_SIZE, VIEW_ANGLES = (400, 300), (-16, -8, 0, 8, 16)


def write_training_directory(root):
    """Write a scene, unrelated images, an image with depth, and two aligned images."""
    for name in ("room é", "unrelated", "depth", "aligned/camera"):
        (root / name).mkdir(parents=True)
    for index, angle in enumerate(VIEW_ANGLES):
        image, depth = render_view(make_camera(angle, IMAGE_SIZE), IMAGE_SIZE)
        Image.fromarray(image).save(root / "room é" / f"{index}.PNG", compress_level=1)
        Image.fromarray(make_texture(index, *IMAGE_SIZE)).save(root / "unrelated" / f"{index}.jpg")
    Image.fromarray(image).save(root / "depth" / "a.jpg", quality=95)
    Image.fromarray((1000 * depth[::2, ::2]).astype(np.uint16)).save(root / "depth" / "a.png")
    for name, divisor in (("day", 1), ("night", 3)):
        Image.fromarray(image // divisor).save(root / "aligned" / "camera" / f"{name}.png")


def make_object_array(*values):
    array = np.empty(len(values), object)
    for index, value in enumerate(values):
        array[index] = value
    return array


def write_megadepth_directory(root):
    """Write one scene of three images in MegaDepth's layout, with LoFTR's index in `root / "index"`."""
    rows = [(None,) * 4]
    for index, size in enumerate([(200, 150), (160, 210), (180, 180)]):
        camera = make_camera(9 * index - 9, size)
        image, depth = render_view(camera, size)
        image_path = f"Undistorted_SfM/0001/images/{index}.jpg"
        depth_path = f"phoenix/S6/zl548/MegaDepth_v1/0001/dense0/depths/{index}.h5"
        for path in (image_path, depth_path):
            (root / path).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(root / image_path)
        with h5py.File(root / depth_path, "w") as file:
            file["depth"] = depth.astype(np.float32)
        rows.append((image_path, depth_path, camera.intrinsic_matrix, np.r_[camera.cam_from_world, [[0, 0, 0, 1]]]))
    arrays = dict(
        zip(("image_paths", "depth_paths", "intrinsics", "poses"), map(make_object_array, *rows), strict=True)
    )
    arrays["pair_infos"] = make_object_array(
        ((1, 2), 0.5, np.zeros(4)), ((2, 3), np.float64(0.4), np.zeros(4)), ((1, 3), 0.0, None)
    )
    for name in ("scene_info_0.1_0.7", "scene_info_val_1500", "trainvaltest_list"):
        (root / "index" / name).mkdir(parents=True)
    np.savez(root / "index/scene_info_0.1_0.7/0001_0.1_0.3.npz", **arrays)
    (root / "index/scene_info_val_1500/0001_0.1_0.3.npz").write_bytes(pickle.dumps(arrays))
    for name in ("train", "val"):
        (root / f"index/trainvaltest_list/{name}_list.txt").write_bytes(b"\xef\xbb\xbf0001_0.1_0.3\r\n\r\n")
