pipewright_folder(PCH nn
  SOURCES attention.cc encoder_decoder.cc gpt2.cc lstm_language_model.cc token_loss.cc unet.cc)
