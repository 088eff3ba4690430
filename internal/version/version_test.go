package version_test

import (
	"regexp"
	"testing"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	"google.golang.org/protobuf/proto"

	"github.com/sendling/sendling/internal/version"
)

func TestStringHasEnvoysShape(t *testing.T) {
	if got := version.String(); !regexp.MustCompile(`^[0-9a-f]{40}/1\.36\.5/(Clean|Modified)/RELEASE/Sendling(-[^/]+)?$`).MatchString(got) {
		t.Errorf("version = %q", got)
	}
}

func TestIdentifyFillsInWhatIsMissing(t *testing.T) {
	for _, given := range []*corev3.Node{nil, {Id: "a"}} {
		node := version.Identify(given)
		build := node.GetUserAgentBuildVersion()
		if node.GetId() != given.GetId() || node.GetUserAgentName() != "envoy" || build.GetVersion().GetMinorNumber() != 36 ||
			build.GetMetadata().AsMap()["implementation"] != "Sendling" {
			t.Errorf("%v became %v", given, node)
		}
		if given.GetUserAgentName() != "" {
			t.Error("the original was changed")
		}
	}
}

func TestIdentifyKeepsWhatTheBootstrapSets(t *testing.T) {
	given := &corev3.Node{UserAgentName: "mine", UserAgentVersionType: &corev3.Node_UserAgentVersion{UserAgentVersion: "7"}}
	if node := version.Identify(given); !proto.Equal(node, given) {
		t.Errorf("%v became %v", given, node)
	}
}
