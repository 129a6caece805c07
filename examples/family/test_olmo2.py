from hexinfer.testing import FamilyContract


class TestOlmo2(FamilyContract):
    model_type = "olmo2"
