// Package agentpb has the bootstrap extension that takes the place of Istio's pilot-agent.
package agentpb
