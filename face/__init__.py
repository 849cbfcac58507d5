"""CurricularFace and ArcFace: face recognition."""
