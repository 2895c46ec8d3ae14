# 31×30×53 = 49,290 video tokens, and the text. The guidance is the checkpoint's own.
model: hunyuanvideo-community/HunyuanVideo-1.5-Diffusers-480p_t2v
offload: model
vae_dtype: bfloat16
vae_tiling: true
fps: 24
generation:
  height: 480
  width: 848
  num_frames: 121
  num_inference_steps: 50
