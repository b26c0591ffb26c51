flatshard_folder(step SOURCES loader.cpp meter.cpp recipe.cpp trainer.cpp)
