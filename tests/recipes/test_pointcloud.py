import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist
from support.runs import logged
from torch.utils.flop_counter import FlopCounterMode

import steadyloop as sl
from steadyloop.recipes import pointcloud
from steadyloop.recipes.pointcloud import Config, PointTransformer

RADHAR = Path(__file__).parents[3] / "shared/data/radhar.npz"
SMALL = Config(points=64, patches=16, width=24, views=2)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def test_each_centre_is_the_point_farthest_from_those_before_it():
    clouds = torch.randn(3, 40, 3, dtype=torch.float64)
    for cloud, centres, distances in zip(clouds.numpy(), *pointcloud.farthest_points(clouds, 10), strict=True):
        chosen = [cdist(cloud, cloud.mean(0, keepdims=True)).argmax()]
        while len(chosen) < 10:
            chosen.append(cdist(cloud, cloud[chosen]).min(1).argmax())
        assert centres.tolist() == chosen
        np.testing.assert_allclose(distances, cdist(cloud[chosen], cloud, "sqeuclidean"))


def test_a_patch_holds_the_nearest_neighbours_of_its_centre():
    clouds = torch.randn(2, 64, 3)
    model = PointTransformer(SMALL, 3, clouds)
    seen = []
    model.offset.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    model(clouds)
    centres, _ = pointcloud.farthest_points(clouds, SMALL.patches)
    for cloud, rows, offsets in zip(clouds, centres, seen[0], strict=True):
        nearest = np.sort(cdist(cloud[rows], cloud))[:, : SMALL.neighbours]
        np.testing.assert_allclose(offsets.norm(dim=2).sort().values * model.spread / 4, nearest, atol=1e-5)


def test_clusters_gather_similar_features_wherever_they_stand():
    kinds = torch.stack([torch.randperm(32) % 4 for _ in range(5)])
    corners = torch.tensor([[-9.0, -2, 0], [-9, 2, 0], [9, 0, -2], [9, 0, 2]])
    order = pointcloud.cluster_order(corners[kinds] + 0.1 * torch.randn(5, 32, 3), 4)
    assert order.sort().values.tolist() == [list(range(32))] * 5
    clusters = kinds.gather(1, order).view(5, 4, 8)
    assert (clusters == clusters[:, :, :1]).all()


@pytest.mark.parametrize("clusters", [1, 4])
def test_cluster_attention_equals_full_attention_masked_to_the_clusters(clusters):
    attention = pointcloud.ClusterAttention(replace(SMALL, clusters=clusters))
    tokens = torch.randn(3, 16, SMALL.width)
    cluster = pointcloud.cluster_order(attention.layer.norm1(tokens), clusters).argsort() // (16 // clusters)
    apart = (cluster[:, :, None] != cluster[:, None]).repeat_interleave(SMALL.heads, dim=0)
    torch.testing.assert_close(attention(tokens), attention.layer(tokens, src_mask=apart))


def test_the_answer_depends_on_where_a_cloud_is_but_not_on_its_order_its_batch_or_the_unit():
    clouds = torch.randn(4, 64, 3, dtype=torch.float64)

    def build(training):
        torch.manual_seed(1)
        return PointTransformer(SMALL, 3, training).double().eval()

    model = build(clouds)
    logits = model(clouds)
    torch.testing.assert_close(model(clouds[:, torch.randperm(64)]), logits)
    torch.testing.assert_close(model(clouds[:1]), logits[:1])
    torch.testing.assert_close(build(1000 * clouds + 50)(1000 * clouds + 50), logits)
    assert (model(clouds + 1) - logits).abs().max() > 1e-3


def test_a_stray_point_counts_no_more_for_lying_farther_out():
    near = torch.randn(2, 64, 3)
    model = PointTransformer(SMALL, 3, near).eval()
    far = near.clone()
    near[:, 0, 0], far[:, 0, 0] = 10, 1e30
    torch.testing.assert_close(model(far), model(near), rtol=0, atol=0)


def test_a_draw_repeats_points_only_when_the_cloud_has_too_few():
    many, few = pointcloud.draw(torch.rand(2, 100), 30), pointcloud.draw(torch.rand(2, 10), 30)
    assert [len(row.unique()) for row in many] == [30, 30] and not many[0].equal(many[1])
    assert [row.bincount().tolist() for row in few] == [[3] * 10] * 2


@pytest.mark.parametrize(
    "wrong", [{"patches": 128}, {"neighbours": 65}, {"clusters": 3}, {"clusters": 32}, {"heads": 5}]
)
def test_settings_that_do_not_fit_together_are_named(wrong):
    with pytest.raises(sl.errors.UsageError, match=next(iter(wrong))):
        replace(SMALL, **wrong)


def test_bad_data_leaves_no_run_folder(tmp_path, folder):
    np.savez(tmp_path / "a.npz", points=np.zeros((10, 8, 2)), labels=np.arange(10) % 2)
    with pytest.raises(sl.errors.DataError):
        pointcloud.train(Config(data=tmp_path / "a.npz"), folder)
    assert not folder.exists()


def test_a_few_clouds_of_a_few_points_train_and_can_be_trained_further(tmp_path, folder):
    np.savez(tmp_path / "a.npz", points=torch.randn(10, 5, 3), labels=np.arange(10) % 2)
    for epochs in 1, 2:
        pointcloud.train(replace(SMALL, data=tmp_path / "a.npz", epochs=epochs), folder)
        assert len(logged(folder, "val/acc")) == len(logged(folder, "loss")) == epochs


def test_a_short_run_learns_the_shapes_and_prints_its_cost(folder):
    pointcloud.train(replace(SMALL, epochs=12), folder)
    (accuracy,) = logged(folder, "test/acc")
    assert accuracy > 0.8

    clouds = torch.randn(1, SMALL.points, 3)
    model = PointTransformer(SMALL, 6, clouds)
    with FlopCounterMode(display=False) as counter, torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        model(clouds)
    printed = re.search(r"([\d,]+) parameters, ([\d,]+) MACs", (folder / "log.txt").read_text()).groups()
    assert printed == (f"{sum(p.numel() for p in model.parameters()):,}", f"{counter.get_total_flops() // 2:,}")


@pytest.mark.slow
@pytest.mark.skipif(not RADHAR.exists(), reason="needs ../shared/data/radhar.npz")
@pytest.mark.parametrize("run_seed", [0, 1, 2])
def test_the_defaults_reach_92_percent_on_the_radar_clouds(folder, run_seed):
    pointcloud.train(Config(data=RADHAR, seed=run_seed), folder)
    assert logged(folder, "test/acc")[-1] >= 0.92
