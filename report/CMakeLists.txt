pipewright_folder(PCH base
  SOURCES chrome_trace.cc html.cc loss.cc memory.cc page.cc spans.cc stages.cc timelines.cc
  USES partitioner proto scheduler
  LINKS nlohmann_json::nlohmann_json)
