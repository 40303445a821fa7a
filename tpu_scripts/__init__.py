"""Runs jaxrlhf on a Cloud TPU slice. Needs only the standard library and gcloud."""
