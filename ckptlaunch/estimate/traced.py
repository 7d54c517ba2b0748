def traced_profiles(*a):
    pass
