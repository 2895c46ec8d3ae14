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
  # The one that Wan is published with, as the example of diffusers' WanPipeline has it.
  negative_prompt: >-
    Bright tones, overexposed, static, blurred details, subtitles, style, works, paintings, images, static, overall
    gray, worst quality, low quality, JPEG compression residue, ugly, incomplete, extra fingers, poorly drawn hands,
    poorly drawn faces, deformed, disfigured, misshapen limbs, fused fingers, still picture, messy background, three
    legs, many people in the background, walking backwards
