"""Models' folders in a bucket."""

import accelerate_fsdp2_ext as ext
from tests.support import models
from tests.support.ranks import error_of, run_ranks
from tests.support.runs import Loop


def test_an_adapter_and_a_whole_model_refuse_each_others_prefix(bucket, tmp_path):
    def run():
        whole, adapter = (Loop(model=build).model for build in (models.llama, models.lora(models.llama)))
        for name, first, second in (("whole", whole, adapter), ("adapter", adapter, whole)):
            for _ in range(2):
                ext.save_sharded_model(first, bucket.url(name))
            assert "Nothing was written" in error_of(ext.save_sharded_model, second, bucket.url(name))

    run_ranks(run, env=bucket.env).assert_succeeded()
    for name, file in (("whole", "model.safetensors"), ("adapter", "adapter_model.safetensors")):
        assert [path.name for path in bucket.download(name, tmp_path / name).glob("*.safetensors")] == [file]
