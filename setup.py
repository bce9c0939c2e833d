from pathlib import Path

from setuptools import find_packages, setup

setup(
    name="accelerate-fsdp2-ext",
    description="Reliable, exact and fast checkpoints for Hugging Face accelerate's FSDP2, with one import",
    long_description=Path(__file__).with_name("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="MIT",
    python_requires=">=3.10",
    packages=find_packages(include=["accelerate_fsdp2_ext*"]),
    package_data={"accelerate_fsdp2_ext": ["py.typed"]},
    entry_points={"console_scripts": ["fsdp2-ext = accelerate_fsdp2_ext.cli.main:main"]},
    install_requires=[
        "accelerate>=1.13",
        "huggingface_hub",
        "humanfriendly>=10",
        "msgspec>=0.19",
        "numpy",
        "packaging",
        "psutil",
        "safetensors>=0.8",
        "torch>=2.11",
        "tqdm",
        "transformers>=5.17",
        "wrapt>=1.16",
        "xxhash>=3",
    ],
    extras_require={
        "test": [
            "coverage",
            "datasets",
            "hypothesis",
            "megatron-fsdp",
            "peft",
            "pytest",
            "schedulefree",
            "torchao",
            "torchdata",
            "trl",
        ],
        "lint": ["import-linter", "mypy", "ruff"],
        "bench": ["matplotlib"],
    },
    classifiers=[
        "Operating System :: POSIX",
        "Programming Language :: Python :: 3",
        "Topic :: Scientific/Engineering :: Artificial Intelligence",
        "Typing :: Typed",
    ],
)
