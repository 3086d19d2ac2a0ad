import pytest

from launcher.recipe.compose import load

SHIPPED = "recipes=fine-tuning/llama/llama3_2_1b_qlora"
AWS_NAME = "recipes=fine-tuning/qwen/llmft_qwen3_8b_seq4k_gpu_sft_lora"


@pytest.mark.parametrize(
    "text",
    [
        "partition: 007\ntime_limit: 12:00:00",
        "defaults: [slurm]\npartition: 007\ntime_limit: 12:00:00".encode("utf-16"),
        "# @package _global_\ncluster: {type: slurm, partition: 007, time_limit: 12:00:00}",
    ],
)
def test_a_cluster_file_with_our_name_lies_over_ours(own, text):
    own("cluster/slurm.yaml", text)
    cluster = load(["cluster=slurm"]).cluster
    assert (cluster.type, cluster.partition, cluster.time_limit) == ("slurm", "007", "12:00:00")
    assert load([]).cluster.type == "local"


@pytest.mark.parametrize("opening", ["defaults: [slurm]", "type: slurm"])
def test_a_cluster_of_the_users_own_as_the_default(own, opening):
    own("cluster/ours.yml", f"{opening}\npartition: gpu")
    own("site.yaml", "defaults:\n  - override /cluster: ours")
    for overrides in ([], [AWS_NAME], ["cluster_type=slurm"], ["cluster=ours", "cluster_type=slurm"]):
        assert load(overrides).cluster.partition == "gpu"
    assert load(["cluster=local"]).cluster.type == "local"


def test_a_cluster_file_that_names_no_backend(own, refused):
    own("cluster/ours.yaml", "partition: gpu")
    (problem,) = refused("cluster=ours")
    assert problem.startswith("cluster.type: ") and "slurm" in problem


def test_the_sites_cluster_keys_hold_only_for_its_cluster(own, tmp_path):
    own("site.yaml", "cluster: {type: k8s, namespace: team}\nbase_results_dir: ~/runs\nenv_vars: {A: 1}")
    config = load([AWS_NAME, "env_vars.B=2"])
    assert (config.cluster.namespace, config.env_vars) == ("team", {"A": "1", "B": "2"})
    assert config.base_results_dir == str(tmp_path.home() / "runs")
    assert load(["cluster=k8s"]).cluster.namespace == "team"
    assert load(["cluster=local"]).cluster.type == "local"


def test_an_aws_name_stays_off_this_machine_whatever_the_site_says(own):
    own("site.yaml", "cluster: local")
    assert load([AWS_NAME]).cluster.type == "slurm"
    assert load([AWS_NAME, "cluster=local"]).cluster.type == "local"


def test_the_sites_hardware_wins_over_our_recipes_but_not_over_the_users(own):
    assert load([SHIPPED]).instance_type == "g5.2xlarge"
    own("site.yaml", "instance_type: p4d.24xlarge")
    own("recipes/team/mine.yaml", "instance_type: g6.xlarge")
    assert load([SHIPPED]).instance_type == load([AWS_NAME]).instance_type == "p4d.24xlarge"
    assert load(["recipes=team/mine"]).instance_type == "g6.xlarge"


def test_own_group_files_and_default_recipe(own, cli):
    own("model/ours.yaml", "name_or_path: acme/model-3B")
    own("tuning/lora.yaml", "rank: 64")
    own("recipes/mine.yaml", "# Ours.\nmodel: ours")
    own("site.yaml", "recipes: mine")
    recipe = load([]).recipes
    assert (recipe.model.name_or_path, recipe.tuning.method, recipe.tuning.rank) == ("acme/model-3B", "lora", 64)
    (listed,) = cli("list", "acme", "--json").json()["recipes"]
    assert (listed["name"], listed["purpose"], listed["origin"]) == ("mine", "Ours.", "own")


def test_the_site_cannot_extend_a_recipe(own, refused):
    own("site.yaml", "defaults: [demo]")
    assert "`recipes: demo`" in refused()[0]


def test_a_group_of_the_users_own(own):
    own("data/support.yaml", "# @package recipes.data\nmax_length: 512")
    own("recipes/mine.yaml", "defaults:\n  - /data: support")
    assert load(["recipes=mine"]).recipes.data.max_length == 512


def test_config_dir_lies_over_the_home_folder(own, write, cli):
    own("site.yaml", "container: home\ninstance_type: g5.xlarge")
    folder = write("my project: ${x}/site.yaml", "container: project\ncluster: slurm").parent
    write("my project: ${x}/cluster/slurm.yaml", "partition: gpu")
    shown = cli("show", "--json", "--config-dir", folder).json()
    assert (shown["container"], shown["instance_type"], shown["cluster"]["partition"]) == (
        "project",
        "g5.xlarge",
        "gpu",
    )
    assert cli("show", "--config-dir", "absent").status == 2


def test_an_edited_group_file_is_read_again(own):
    own("cluster/slurm.yaml", "partition: a")
    assert load(["cluster=slurm"]).cluster.partition == "a"
    own("cluster/slurm.yaml", "partition: other")
    assert load(["cluster=slurm"]).cluster.partition == "other"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("partition: [gpu", "slurm.yaml, line 1: not valid YAML"),
        ("partitoin: gpu", "Did you mean cluster.partition?"),
        ("defaults: [k8]", "Did you mean k8s?"),
        ("defaults: 3", "defaults"),
        ("partition: a${", "cluster.partition"),
    ],
)
def test_a_faulty_group_file(own, refused, text, expected):
    own("cluster/slurm.yaml", text)
    (problem,) = refused("cluster=slurm")
    assert expected in problem


def test_loading_inside_another_hydra_application_leaves_it_working(write):
    from hydra import compose, initialize_config_dir

    with initialize_config_dir(str(write("app/app.yaml", "answer: 42").parent), version_base="1.3"):
        assert load(["model=falcon_7b", "tuning=dora"]).recipes.tuning.method == "dora"
        assert compose("app").answer == 42
