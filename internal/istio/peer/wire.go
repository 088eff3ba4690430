package peer

import "google.golang.org/protobuf/proto"

// maxDepth leaves room for a node's whole metadata, which older proxies send.
const maxDepth = 64

// Marshal encodes a message for a peer, the same way each time. It returns nil if some text in it is not UTF-8.
func Marshal(msg proto.Message) []byte {
	encoded, err := proto.MarshalOptions{Deterministic: true}.Marshal(msg)
	if err != nil {
		return nil
	}
	return encoded
}

// Unmarshal decodes a message from a peer.
func Unmarshal(encoded []byte, into proto.Message) error {
	return proto.UnmarshalOptions{RecursionLimit: maxDepth, DiscardUnknown: true}.Unmarshal(encoded, into)
}
