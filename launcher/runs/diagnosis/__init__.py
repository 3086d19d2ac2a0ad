"""Why a job failed, from its log or any other trainer's."""
