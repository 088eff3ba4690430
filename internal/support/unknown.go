package support

// UnknownFieldPolicy says what becomes of a field that is newer than our protos. Inside a
// TLS, RBAC or authentication message, such a field is refused under every policy.
type UnknownFieldPolicy uint8

const (
	// WarnUnknown is the default.
	WarnUnknown UnknownFieldPolicy = iota
	// RejectUnknown is --reject-unknown-dynamic-fields.
	RejectUnknown
	// IgnoreUnknown is --ignore-unknown-dynamic-fields.
	IgnoreUnknown
)
