// Package version says which release of Envoy this build stands in for, and that it is Sendling.
package version

import (
	"fmt"
	"runtime/debug"
	"strings"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	typev3 "github.com/envoyproxy/go-control-plane/envoy/type/v3"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/structpb"
)

// The release of Envoy whose behaviour is followed.
const major, minor, patch = 1, 36, 5

const product = "Sendling"

// stamp is Sendling's own version. `make build` has the linker set it.
var stamp string

// String has the five parts of Envoy's version. The last, where Envoy names its TLS library, is
// "Sendling", followed by a hyphen and its own version if the build recorded one.
func String() string {
	commit, status := revision()
	name := product
	if own := ownVersion(); own != "" {
		// A tag may have the character that divides the parts.
		name += "-" + strings.ReplaceAll(own, "/", "-")
	}
	return fmt.Sprintf("%s/%d.%d.%d/%s/RELEASE/%s", commit, major, minor, patch, status, name)
}

// ownVersion falls back on the module's version, which is all that `go install` records.
func ownVersion() string {
	if module := ownBuild().Main.Version; stamp == "" && module != "(devel)" {
		return module
	}
	return stamp
}

// ownBuild is empty in a program that embeds the proxy, whose version and commit are not ours.
func ownBuild() *debug.BuildInfo {
	if info, ok := debug.ReadBuildInfo(); ok && info.Main.Path == "github.com/sendling/sendling" {
		return info
	}
	return new(debug.BuildInfo)
}

// Identify returns a copy of node, which may be nil, as control planes are to see it.
// Some choose what to send by the agent's name and version, so these are Envoy's unless node has its own.
func Identify(node *corev3.Node) *corev3.Node {
	identified := &corev3.Node{}
	proto.Merge(identified, node)
	if identified.GetUserAgentName() == "" {
		identified.UserAgentName = "envoy"
	}
	if identified.GetUserAgentVersionType() == nil {
		commit, status := revision()
		identified.UserAgentVersionType = &corev3.Node_UserAgentBuildVersion{UserAgentBuildVersion: &corev3.BuildVersion{
			Version: &typev3.SemanticVersion{MajorNumber: major, MinorNumber: minor, Patch: patch},
			Metadata: &structpb.Struct{Fields: map[string]*structpb.Value{
				"implementation":  structpb.NewStringValue(product),
				"build.type":      structpb.NewStringValue("RELEASE"),
				"revision.sha":    structpb.NewStringValue(commit),
				"revision.status": structpb.NewStringValue(status),
			}},
		}}
	}
	return identified
}

// revision gives forty zeros for a build that recorded no commit.
func revision() (commit, status string) {
	commit, status = strings.Repeat("0", 40), "Clean"
	for _, setting := range ownBuild().Settings {
		switch {
		case setting.Key == "vcs.revision":
			commit = setting.Value
		case setting.Key == "vcs.modified" && setting.Value == "true":
			status = "Modified"
		}
	}
	return commit, status
}
