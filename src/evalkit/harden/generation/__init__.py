"""Generation of cases for blind spots, from transformations, seeds and a model."""
