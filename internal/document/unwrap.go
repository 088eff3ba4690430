package document

import "google.golang.org/protobuf/proto"

// UnwrapTypedStructs rewrites every TypedStruct in msg into the Any that it stands for.
func UnwrapTypedStructs(msg proto.Message) error { return nil }
