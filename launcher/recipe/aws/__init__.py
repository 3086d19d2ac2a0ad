"""The names and keys of aws/sagemaker-hyperpod-recipes, turned into ours. Nothing past composition sees them."""

from launcher.recipe.aws.keys import translate
from launcher.recipe.aws.layers import complete, file_layer, name_layer
from launcher.recipe.aws.names import names

__all__ = ["complete", "file_layer", "name_layer", "names", "translate"]
