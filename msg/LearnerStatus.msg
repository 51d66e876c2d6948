string phase          # idle, recording, checking, encoding, training or calibrating
string name           # the environment being recorded or learned
string job_id         # empty unless a request to learn is under way
uint32 samples        # recorded for it and not yet learned; when idle, the recent views in memory
float32 progress      # 0 to 1
float32 seconds_left  # NaN if not known
string note           # why samples are not being kept, or why learning is slow
LearnResult last_result

# Published depth against the range sensor, over the last seconds. NaN without either.
float32 live_delta1
float32 live_scale     # median of depth / truth
float32 live_coverage  # share of truth within one standard deviation
