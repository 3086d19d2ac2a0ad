type: sm_jobs
