from hexinfer.adapters.io.huggingface import HuggingFaceModel
from hexinfer.models.loading.tensors import TensorReader
from hexinfer.models.loading.weights import WeightLoader


def weight_loader(folder, runtime, plan):
    tensors = TensorReader(HuggingFaceModel(str(folder)).checkpoint(), plan.dtype)
    return WeightLoader(tensors, runtime, plan)
