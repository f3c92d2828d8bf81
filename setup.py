"""Maps the top-level `configs/` folder into the package, so that installed configs run by name."""

from setuptools import find_packages, setup

setup(
    packages=[*find_packages(include=["jaxrl_llm", "jaxrl_llm.*"]), "jaxrl_llm.configs", "jaxrl_llm.configs.methods"],
    package_dir={"jaxrl_llm": "jaxrl_llm", "jaxrl_llm.configs": "configs"},
    package_data={"jaxrl_llm": ["py.typed", "templates/*"]},
)
