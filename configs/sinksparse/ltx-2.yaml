# As in the example of diffusers' LTX2Pipeline. Its 16×16×24 = 6,144 video tokens are too few to gain, so with no
# --density they run dense. At 1280×704 there are 14,080, which run sparse.
model: Lightricks/LTX-2
offload: model
vae_dtype: bfloat16
vae_tiling: true
fps: 24
generation:
  height: 512
  width: 768
  num_frames: 121
  num_inference_steps: 30
  guidance_scale: 3.0
  negative_prompt: worst quality, inconsistent motion, blurry, jittery, distorted
