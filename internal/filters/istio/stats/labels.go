package stats

import (
	"cmp"
	"slices"
	"strconv"

	"github.com/sendling/sendling/internal/message"
)

// label is one of Istio's standard labels.
type label uint8

// Each end of an exchange has these labels, counted from source or destination.
const (
	workload label = iota
	workloadNamespace
	principal
	app
	version
	canonicalService
	canonicalRevision
	cluster
	perEndLabels
)

const (
	source      label = 0
	destination label = perEndLabels
)

const (
	service label = 2*perEndLabels + iota
	serviceName
	serviceNamespace
	reporter
	requestProtocol
	securityPolicy
	// These become text only when a series is made.
	responseFlags
	responseCode
	grpcStatus
	standardLabels

	textLabels = responseFlags
)

var labelNames = [standardLabels]string{
	"source_workload", "source_workload_namespace", "source_principal", "source_app", "source_version",
	"source_canonical_service", "source_canonical_revision", "source_cluster",
	"destination_workload", "destination_workload_namespace", "destination_principal", "destination_app", "destination_version",
	"destination_canonical_service", "destination_canonical_revision", "destination_cluster",
	"destination_service", "destination_service_name", "destination_service_namespace",
	"reporter", "request_protocol", "connection_security_policy", "response_flags", "response_code", "grpc_response_status",
}

// labelSet has a bit for each label.
type labelSet uint32

const (
	allLabels labelSet = 1<<standardLabels - 1
	// peerLabels are known before the outcome is.
	peerLabels       labelSet = 1<<requestProtocol - 1
	connectionLabels labelSet = 1<<responseCode - 1
)

func (s labelSet) has(l label) bool { return s&(1<<l) != 0 }

// labelNamed returns an empty set for a name that is not standard.
func labelNamed(name string) labelSet {
	if i := slices.Index(labelNames[:], name); i >= 0 {
		return 1 << i
	}
	return 0
}

const (
	unknown = "unknown"
	// maxValue bounds a label's value. A host name with its port fits.
	maxValue = 320
)

func clip(value string) string { return value[:min(len(value), maxValue)] }

// labels are the values of the standard labels.
type labels struct {
	text  [textLabels]string
	flags message.Flags
	code  uint32
	// grpcStatus counts only if hasGRPCStatus is true.
	grpcStatus    uint32
	hasGRPCStatus bool
}

// keepOnly blanks the other labels, so that they do not tell series apart.
func (l *labels) keepOnly(kept labelSet) {
	for i := range textLabels {
		if !kept.has(i) {
			l.text[i] = ""
		} else if len(l.text[i]) > maxValue {
			l.text[i] = clip(l.text[i])
		}
	}
	if !kept.has(responseFlags) {
		l.flags = 0
	}
	if !kept.has(responseCode) {
		l.code = 0
	}
	if !kept.has(grpcStatus) {
		l.grpcStatus, l.hasGRPCStatus = 0, false
	}
}

func (l *labels) value(of label) string {
	switch {
	case of < textLabels:
		return l.text[of]
	case of == responseFlags:
		return cmp.Or(l.flags.String(), "-")
	case of == responseCode:
		return strconv.Itoa(int(l.code))
	case l.hasGRPCStatus:
		return strconv.FormatUint(uint64(l.grpcStatus), 10)
	}
	return ""
}
