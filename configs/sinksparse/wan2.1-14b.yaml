# 21×45×80 = 75,600 tokens.
model: Wan-AI/Wan2.1-T2V-14B-Diffusers
prompts: scenes
offload: model
scheduler:
  flow_shift: 5.0
generation:
  height: 720
  width: 1280
  num_frames: 81
  num_inference_steps: 50
  guidance_scale: 5.0
