"""The base class of torch's batch norms, by which libraries recognise one."""

import torch

BatchNorm = torch.nn.modules.batchnorm._BatchNorm
