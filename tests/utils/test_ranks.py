from mlx_report import get_rank, get_world_size


def test_outside_a_distributed_job_there_is_one_rank():
    assert get_rank() == 0
    assert get_world_size() == 1
