package runtimekeys

import "google.golang.org/protobuf/types/known/structpb"

func parseUint(*structpb.Value) (uint64, bool)   { return 0, false }
func parseShare(*structpb.Value) (uint64, bool)  { return 0, false }
func parseFloat(*structpb.Value) (float64, bool) { return 0, false }
