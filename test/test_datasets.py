import cv2
import numpy as np
import pytest
import yaml
from recordings import CAMERA, view

from lifelong_depth_ros.errors import DepthError
from lifelong_depth_ros.evaluation.evaluate import with_truth
from lifelong_depth_ros.sources import simulation
from lifelong_depth_ros.sources.opening import open_source

IMAGE, DEPTH = view()
DEPTH = DEPTH * (DEPTH < 10)
CALIBRATION = {
    "image_width": 320,
    "image_height": 240,
    "camera_matrix": {"data": CAMERA.matrix.ravel().tolist()},
}


def save(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    assert cv2.imwrite(str(path), pixels[..., ::-1] if pixels.ndim == 3 else pixels)


def only_frame(path, **options):
    with open_source(path, options) as source:
        ((frame, truth),) = map(with_truth, source.labelled())
    assert np.array_equal(frame.image, IMAGE)
    return frame.camera, truth


@pytest.mark.parametrize(
    "text",
    [
        "data/c.png,data/d.png\n",
        "\ufeffcolour,depth\r\n data\\c.png , data\\d.png ,\r\n\r\n",
        '"c.png","d.png"',
        "c.png;d.png",
    ],
)
def test_the_papers_csv_list(tmp_path, text):
    save(tmp_path / "data/c.png", IMAGE)
    save(tmp_path / "data/d.png", np.rint(DEPTH * 256).astype(np.uint16))
    path = tmp_path / "data/list.csv"
    path.write_bytes(text.encode())
    with pytest.raises(DepthError, match="--focal-px"):
        only_frame(path)
    with pytest.raises(DepthError, match="--depth-unit-m"):
        only_frame(path, focal_px=260)
    camera, truth = only_frame(path, focal_px=260, depth_unit_m=1 / 256)
    assert camera == CAMERA and np.allclose(truth, DEPTH, atol=0.002)


def test_nyu_training_depth_is_8_bit(tmp_path):
    save(tmp_path / "nyu2_train/c.png", IMAGE)
    save(tmp_path / "nyu2_train/d.png", np.rint(DEPTH * 25.5).astype(np.uint8))
    (tmp_path / "nyu.csv").write_text("nyu2_train/c.png,nyu2_train/d.png")
    (tmp_path / "nyu.yaml").write_text(yaml.safe_dump(CALIBRATION))
    assert np.allclose(only_frame(tmp_path / "nyu.csv")[1], DEPTH, atol=0.02)


@pytest.mark.parametrize(
    ("text", "words"),
    [("a.png", "line 1"), ("a.png,b.png", "does not exist"), ("", "no pictures")],
)
def test_a_faulty_list_names_the_cause(tmp_path, text, words):
    (tmp_path / "list.csv").write_text(text)
    with pytest.raises(DepthError, match=words):
        only_frame(tmp_path / "list.csv", focal_px=260)


def test_tum_pairs_by_time_and_knows_its_cameras(tmp_path):
    save(tmp_path / "rgb/1.png", IMAGE)
    save(tmp_path / "depth/1.png", np.rint(DEPTH * 5000).astype(np.uint16))
    (tmp_path / "rgb.txt").write_text(
        "# file: 'rgbd_dataset_freiburg3_x.bag'\n5.00 rgb/1.png\n9.0 rgb/2.png\n"
    )
    (tmp_path / "depth.txt").write_text("4.97 depth/0.png\n5.01 depth/1.png\n")
    camera, truth = only_frame(tmp_path)
    assert camera.fx == 535.4 / 2 and np.allclose(truth, DEPTH, atol=0.001)


def test_a_plain_folder_with_its_calibration(tmp_path):
    save(tmp_path / "color/7.png", IMAGE)
    save(tmp_path / "depth/7.tiff", DEPTH)
    (tmp_path / "camera.yaml").write_text(yaml.safe_dump(CALIBRATION | {"depth_unit_m": 1}))
    camera, truth = only_frame(tmp_path)
    assert camera == CAMERA and np.array_equal(truth, DEPTH)


def test_kitti_raw(tmp_path):
    drive, place = tmp_path / "day/drive_sync", simulation.place_named("warehouse")
    save(drive / "image_02/data/0.png", IMAGE)
    points = simulation.scan(place, place.pose(1000)).view("f4").reshape(-1, 3)
    (drive / "velodyne_points/data").mkdir(parents=True)
    np.pad(points, ((0, 0), (0, 1))).tofile(drive / "velodyne_points/data/0.bin")
    # The colour camera is 0.5 m from the reference camera, as P's last column says.
    (drive.parent / "calib_velo_to_cam.txt").write_text(
        "calib_time: 1:2\nR: 0 -1 0 0 0 -1 1 0 0\nT: -0.5 -0.1 0\n"
    )
    (drive.parent / "calib_cam_to_cam.txt").write_text(
        "R_rect_00: 1 0 0 0 1 0 0 0 1\nS_rect_02: 320 240\n"
        "P_rect_02: 260 0 159.5 130 0 260 119.5 0 0 0 1 0\n"
    )
    camera, truth = only_frame(drive.parent)
    labelled = (truth > 0) & (DEPTH > 0)
    assert camera == CAMERA and np.median(np.abs(truth[labelled] / DEPTH[labelled] - 1)) < 0.005
