# 21×30×52 = 32,760 tokens.
model: Wan-AI/Wan2.1-T2V-1.3B-Diffusers
prompts: scenes
scheduler:
  flow_shift: 3.0
generation:
  height: 480
  width: 832
  num_frames: 81
  num_inference_steps: 50
  guidance_scale: 5.0
