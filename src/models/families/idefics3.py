"""Idefics 3 and SmolVLM, which is the same model under another name: Llama, with images."""

from ..family import multimodal
from ..vision.idefics3 import Idefics3Vision
from .llama import llama

idefics3 = multimodal("idefics3", "Idefics3ForConditionalGeneration", llama, vision=Idefics3Vision)
smolvlm = multimodal("smolvlm", "SmolVLMForConditionalGeneration", llama, vision=Idefics3Vision)
