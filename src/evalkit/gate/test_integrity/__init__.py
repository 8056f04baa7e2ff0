"""The tests stage: the tests pass, and the change neither loses nor overrides a base test."""
