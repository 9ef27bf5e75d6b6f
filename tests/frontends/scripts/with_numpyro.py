"""A NumPyro program that knows nothing of hlo-jit."""

import jax
import numpy as np
import numpyro
from numpyro import distributions, infer

numpyro.enable_x64()  # a sampler amplifies rounding


def model(y):
    mean = numpyro.sample("mean", distributions.Normal(0, 5))
    scale = numpyro.sample("scale", distributions.HalfNormal(2))
    numpyro.sample("y", distributions.Normal(mean, scale), obs=y)


mcmc = infer.MCMC(infer.NUTS(model), num_warmup=10, num_samples=5, progress_bar=True)
mcmc.run(jax.random.key(0), 3 + np.random.default_rng(0).standard_normal(20))
print(mcmc.get_samples()["mean"].tolist())
