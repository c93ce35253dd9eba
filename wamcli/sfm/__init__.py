"""From a scene's images to tracks: retrieval, pair selection, the match store and track building."""
